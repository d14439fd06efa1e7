"""What a learner should converge to, and its errors, for each kind of problem."""
