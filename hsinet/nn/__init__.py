"""Networks, and models that contain networks, in plain torch. A tensor's first axis runs over many fits."""
