"""Networks, and the models that contain some, in plain torch and over the member axis."""
