import pandas as pd

from cardcp import load


def test_declared_bounds_cut_the_intervals_and_go_with_a_shared_prior(call, houses, tiny, tmp_path):
    table = houses(400)
    table.to_csv(tmp_path / "houses.csv", index=False)
    top = round(table.price.max()) + 1
    keys = "data=table", "data.path=houses.csv", "data.target=price", *tiny[1:]
    call("train", *keys, f"data.bounds=[-inf,{top}]", "alpha=0.001", "run=run").ok()
    call("predict", "run=run", "input=houses.csv", "output=out.csv").ok()
    written = pd.read_csv(tmp_path / "out.csv")
    assert (written.upper == top).all() and (written.lower == -float("inf")).all()
    assert (load(tmp_path / "run").predict_interval(table.drop(columns="price"))[:, 1] == top).all()
    call("train", *keys[:3], "model.prior.from=run", "data.bounds=[0,null]").refused("data.bounds")
    call("train", *keys, "data.bounds=[null,1]").refused("data.bounds", "price", "widen")
