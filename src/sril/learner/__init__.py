"""The learner: what learns tasks, predicts, saves and loads."""
