"""The built-in learners, by the name that a study file uses. `base.Learner` is their interface."""

from fedmend.learning.base import Learner
from fedmend.learning.dividemix import DivideMix
from fedmend.learning.fedavg import FedAvg
from fedmend.learning.fedcorr import FedCorr
from fedmend.learning.fedlnl import FedLnl
from fedmend.learning.fedlsr import FedLsr
from fedmend.learning.fedsgd import FedSgd
from fedmend.learning.rofl import RoFl
from fedmend.learning.s_adaptation import SAdaptation
from fedmend.learning.site_em import SiteEm
from fedmend.learning.volminnet import VolMinNet

LEARNERS: dict[str, type[Learner]] = {
    "fedsgd": FedSgd,
    "fedavg": FedAvg,
    "fedlnl": FedLnl,
    "fedcorr": FedCorr,
    "rofl": RoFl,
    "fedlsr": FedLsr,
    "volminnet": VolMinNet,
    "s-adaptation": SAdaptation,
    "dividemix": DivideMix,
    "site-em": SiteEm,
}
