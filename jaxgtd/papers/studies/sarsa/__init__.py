"""The claims of Zou, Xu and Liang (2019) about SARSA, and the sweeps that test them."""

from jaxgtd.papers.studies.sarsa.chattering import check_chattering
from jaxgtd.papers.studies.sarsa.constant_steps import check_constant_steps
from jaxgtd.papers.studies.sarsa.fitted import check_fitted
from jaxgtd.papers.studies.sarsa.mixing import check_mixing
from jaxgtd.papers.studies.sarsa.quality import check_quality
from jaxgtd.papers.studies.sarsa.rate import check_rate
from jaxgtd.papers.studies.sarsa.small_steps import check_small_steps
from jaxgtd.papers.studies.sarsa.stability import check_stability

CHECKS = (
    check_rate,
    check_constant_steps,
    check_fitted,
    check_mixing,
    check_small_steps,
    check_stability,
    check_chattering,
    check_quality,
)
