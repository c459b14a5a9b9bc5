"""The defaults that a function and its command share. This imports nothing, so --help is quick."""

FIND_SECONDS = 60.0  # for one problem's candidates
COMPARE_SECONDS = 30.0  # likewise
HANG_SECONDS = 30.0  # after which a candidate counts as hung
ADVISE_SECONDS = 300.0
WARMUP_STEPS = 4  # one that is cold, and three whose median is the wall time
AUTO_SHARE = 0.1  # of a job's time, for auto() to tune in
EFFORT = "normal"
MODEL_INPUT = "32,3,224,224"
PREDICTED_GPU = "h200"
