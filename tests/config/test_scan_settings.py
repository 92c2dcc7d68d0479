"""Scans are read without Hydra unless the user changes a value. The settings must be those that Hydra gives."""

import json

import pytest

from hsinet.config.compose import compose_settings, file_options
from hsinet.config.scans import default_config


@pytest.mark.parametrize("roi", [None, *file_options("roi")])
def test_the_defaults_are_those_that_hydra_composes(roi):
    composed = compose_settings("extract", [f"roi={roi}"] if roi else [])
    assert json.dumps(default_config(roi), sort_keys=True) == json.dumps(composed, sort_keys=True)
