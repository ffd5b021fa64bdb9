# Networks, as backbone and model.prior set them. Any scikit-learn estimator: prior._target_=<class>.
