"""The words that a sweep and its result give a fixed meaning."""

AVERAGES = ("none", "weighted", "uniform", "tail")

METRICS = {
    "squared_error": "‖θ − θ*‖², to the nearest solution",
    "mspbe": "(b − Aθ)ᵀC⁺(b − Aθ), with no factor ½",
    "rmspbe": "the root of mspbe",
    "neu": "‖b − Aθ‖²",
    "value_error": "‖V − Φθ‖, weighted by the stationary law",
    "estimation_error": "‖Φ(θ − θ*)‖, weighted by the stationary law",
    "gap": "the primal-dual gap over the balls or boxes",
    "tracking_error": "‖h − M⁺(b − Aθ)‖² for the second weight vector h",
    "weights": "the estimate itself",
    "reward_per_step": "the mean reward so far",
    "return_per_episode": "the undiscounted return of the latest episode that ended",
}
REWARDS = ("reward_per_step", "return_per_episode")
NEAREST = "nearest_fixed_point"

RESERVED = {"seed", "step", "feature", "case", "cell", "diverged_at", NEAREST, *METRICS}
RESERVED |= {"second_eigenvalue", "mixing_time", "exponent", "constant", "reason"}
RESERVED |= {"prediction_reason"}
