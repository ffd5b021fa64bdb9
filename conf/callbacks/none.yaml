# Add your own as +callbacks.<name>._target_=<class>.
