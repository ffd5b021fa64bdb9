_target_: cardcp.training.curves.CSVCurves
