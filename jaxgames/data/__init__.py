"""Users' tables, and fitting a location family to a log of play."""

from jaxgames.data.applicants import Applicants, read_applicants
from jaxgames.data.fitting import FittedFamily, fit_location_family
from jaxgames.data.price_log import PriceLog, read_price_log
from jaxgames.data.rides import Rides, read_rides
from jaxgames.data.table import DataWarning

__all__ = [
    "Applicants",
    "DataWarning",
    "FittedFamily",
    "PriceLog",
    "Rides",
    "fit_location_family",
    "read_applicants",
    "read_price_log",
    "read_rides",
]
