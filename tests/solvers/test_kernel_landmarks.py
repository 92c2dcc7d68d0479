import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

import hsinet


def test_fixed_kernel_ridge_on_landmarks_equals_scikit_learns_nystroem(trial_table):
    overrides = ["model=kernel_ridge", "model.landmarks=16", "model.alpha=0.1", "model.gamma=0.05"]
    model = hsinet.train(trial_table, "lignin", group="family", overrides=overrides).model
    x, y = trial_table.iloc[:, 6:46], trial_table["lignin"]
    landmarks = model.parts[0].model.support[0, 0].numpy()
    features = (
        Nystroem(gamma=0.05, n_components=16).fit(landmarks).transform(((x - x.mean()) / x.std()).to_numpy())
    )
    expected = Ridge(0.1, fit_intercept=False).fit(features, y - y.mean()).predict(features) + y.mean()
    np.testing.assert_allclose(model.predict(trial_table)["lignin"], expected, rtol=1e-9)
