"""An augmentation of the user's own, typed as an override."""

from hsinet.config.compose import compose_settings


def test_it_gets_only_the_settings_that_were_typed():
    typed = ["model=mlp", "augment._target_=my_code.dusty", "+augment.specks=3", "augment.noise=0.1"]
    own = compose_settings("train", typed)["model"]["augment"]
    assert own == {"_target_": "my_code.dusty", "specks": 3, "noise": 0.1}
