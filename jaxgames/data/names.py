"""Names of companies and places, whatever their letter case, spacing and final full stop."""

import unicodedata

import numpy as np
import pandas as pd


def read_names(values: pd.Series) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's index into the distinct names, which are sorted and spelled as they most often are."""
    codes, distinct = pd.factorize(values)
    spelled = [" ".join(unicodedata.normalize("NFC", str(name)).split()) for name in distinct]
    keys = [unicodedata.normalize("NFKC", name).casefold().rstrip(". \0") for name in spelled]
    names = pd.DataFrame({"spelled": spelled, "key": keys, "rows": np.bincount(codes)})
    counted = names.groupby(["key", "spelled"], as_index=False)["rows"].sum()
    usual = counted.sort_values(["key", "rows", "spelled"], ascending=[True, False, True]).drop_duplicates("key")
    return pd.Index(usual["key"]).get_indexer(names["key"])[codes], tuple(usual["spelled"])
