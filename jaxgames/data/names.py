"""Names of companies and places, whatever their letter case, spacing and final full stop."""

import re
import unicodedata

import numpy as np
import pandas as pd

from jaxgames.data.files import as_text


def read_names(values: pd.Series) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's index into the distinct names, which are sorted and spelled as they most often are."""
    codes, distinct = pd.factorize(values)
    spelled = [" ".join(unicodedata.normalize("NFC", name).split()) for name in as_text(pd.Series(distinct))]
    keys = [unicodedata.normalize("NFKC", name).casefold().rstrip(". \0") for name in spelled]
    names = pd.DataFrame({"spelled": spelled, "key": keys, "rows": np.bincount(codes)})
    counted = names.groupby(["key", "spelled"], as_index=False)["rows"].sum()
    usual = counted.sort_values(["key", "rows", "spelled"], ascending=[True, False, True]).drop_duplicates("key")
    return pd.Index(usual["key"]).get_indexer(names["key"])[codes], tuple(usual["spelled"])


def read_numbered_names(values: pd.Series) -> tuple[np.ndarray, tuple[str, ...]]:
    """As `read_names`, but Shop 2 comes before Shop 10."""
    codes, names = read_names(values)
    order = np.argsort(
        [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()) for name in names], kind="stable"
    )
    return np.argsort(order)[codes], tuple(names[k] for k in order)
