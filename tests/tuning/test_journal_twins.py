import numpy as np
import pytest

from hsinet.tuning.journal import journal


def test_a_job_that_ran_beside_its_twin_resumes_after_the_twin_has_finished(tmp_path):
    with (
        journal(tmp_path / "first", "job"),
        pytest.raises(KeyboardInterrupt),
        journal(tmp_path / "second", "job") as second,
    ):
        second.record({"fit": {"tally": np.ones(3)}})
        raise KeyboardInterrupt
    with journal(tmp_path / "second", "job") as resumed:
        assert list(resumed.fits) == ["fit"]
