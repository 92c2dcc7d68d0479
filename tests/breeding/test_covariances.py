"""Several traits, fields, residuals by site and diallels: against other programs, and against dense matrices."""

import numpy as np
import pandas as pd
import pytest

import hsinet
from benchmarks.covariances import REFERENCES, reference_case


@pytest.mark.parametrize("name", REFERENCES)
def test_real_trials_agree_with_other_programs(name, shared):
    reference, table, flags = reference_case(name, shared)
    result = hsinet.blup(table, **flags)
    assert result.components.reml_deviance[0] == pytest.approx(reference["deviance"], abs=2e-4)

    expected = reference.get("blup") or reference["breeding_value"]
    effects = result.blups.rename(columns={"group": "id", "blup": "breeding_value"})
    effects = effects if "blup" in reference else result.individuals
    for trait, found in effects.groupby("target"):
        values = pd.Series(expected.get(trait, expected))
        found = found.set_index("id").breeding_value[values.index]
        assert found.to_numpy() == pytest.approx(values.to_numpy(), abs=5e-4 * values.std() + 1e-9)

    if "covariances" in reference:
        upper = np.triu_indices(len(reference["traits"]))
        for term, found in result.covariances.groupby("term"):
            for column in ("covariance", "correlation", "standard_error"):
                matrix = np.array(reference[column + "s"][term])
                assert found[column].to_numpy() == pytest.approx(matrix[upper], rel=2e-3)
        return
    variances = result.variances.set_index("term")
    errors = pd.Series(reference["standard_errors"], dtype=float)
    assert variances.variance.to_dict() == pytest.approx(reference["variances"], abs=1e-3 * errors.max())
    assert variances.standard_error.to_dict() == pytest.approx(
        errors[variances.index].to_dict(), rel=2e-3, nan_ok=True
    )
    if "correlations" in reference:
        found = result.field_correlations
        assert found.correlation.tolist() == pytest.approx(list(reference["correlations"].values()), abs=1e-4)
        assert found.standard_error.tolist() == pytest.approx(
            errors[["rho_row", "rho_col"]].tolist(), rel=2e-3
        )
    if "cross_value" in reference:
        crosses = hsinet.blup(table, **flags | {"overrides": []}).blups
        pairs = crosses.group.str.split(":").map(sorted).str.join(":")
        assert dict(zip(pairs, crosses.blup, strict=True)) == pytest.approx(
            reference["cross_value"], abs=1e-3
        )
        assert dict(zip(pairs, crosses.sca, strict=True)) == pytest.approx(reference["sca"], abs=1e-3)
