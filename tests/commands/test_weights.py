import numpy as np
import pandas as pd

TABLE = "data=table", "data.path=rows.csv", "data.target=y"
QUICK = "model=prior", "model.prior.epochs=1"


def test_weights_groups_and_time_are_needed_for_training_alone(call):
    random, row = np.random.default_rng(0), np.arange(200)
    frame = pd.DataFrame({"x": random.normal(size=200), "y": random.normal(size=200), "day": row})
    frame.assign(w=row % 5, visit=row // 4).to_csv("rows.csv", index=False)
    frame.to_csv("new.csv", index=False)
    keys = "data.weight=w", "data.group=visit", "data.time=day", "data.validation=0.1"
    trained = call("train", *TABLE, *QUICK, *keys, "run=run").ok()
    assert "weighs the training rows" in trained.out + trained.err
    call("predict", "run=run", "input=new.csv", "output=out.csv").ok()
    assert len(pd.read_csv("out.csv")) == 200
    call("train", *TABLE, *QUICK, "model.prior.from=run").refused("data.weight=w")
    call("train", *TABLE, "data.weight=w", "model=ensemble").refused("weighted rows")
    call("train", *TABLE, "data.weight=x").refused("negative")
    call("train", *TABLE, "data.weight=y").refused("no other role")
