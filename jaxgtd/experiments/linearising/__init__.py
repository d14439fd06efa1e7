"""From an experiment's samples and its learner's update to a linear model. Start at `route`."""
