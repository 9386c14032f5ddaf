"""Names of companies and places, whatever their letter case and spacing."""

import unicodedata

import numpy as np
import pandas as pd


def read_names(values: pd.Series) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each row's index into the distinct names, which are sorted and spelled as they most often are."""
    codes, distinct = pd.factorize(values)
    spelled = [" ".join(unicodedata.normalize("NFC", str(name)).split()) for name in distinct]
    names = pd.DataFrame({"spelled": spelled, "key": [name.casefold() for name in spelled], "rows": np.bincount(codes)})
    counted = names.groupby(["key", "spelled"], as_index=False)["rows"].sum()
    usual = counted.sort_values(["key", "rows", "spelled"], ascending=[True, False, True]).drop_duplicates("key")
    return pd.Index(usual["key"]).get_indexer(names["key"])[codes], tuple(usual["spelled"])
