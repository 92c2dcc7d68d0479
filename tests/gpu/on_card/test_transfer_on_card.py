"""A model that was moved to the card is transferred, and stays where it is."""

import pandas as pd

import hsinet
from hsinet.inference.corrected import unwrap_corrections
from hsinet.simulation.trial import simulate_trial


def test_a_model_on_the_card_is_transferred_as_on_the_cpu():
    old = simulate_trial(families=10, trees=4, bands=20, tissues=()).table
    new = old.assign(**{band: old[band] + 0.02 for band in old.filter(regex=r"^\d")})
    model = hsinet.train(old, "lignin", group="family", overrides=["model=pls", "split.folds=2"]).model
    on_card = model.to("card")
    moved, expected = (hsinet.transfer(either, new[:15], old).model for either in (on_card, model))
    assert on_card.parts[0].model.device.type == "card"
    assert unwrap_corrections(moved.to("card").parts[0].model)[0].device.type == "card"
    pd.testing.assert_frame_equal(moved.to("card").predict(new), expected.predict(new))
