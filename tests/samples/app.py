"""The app of the sample round."""

import numpy as np
import redpoll

app = redpoll.App(version="sample")
app.init(lambda ctx: {"w": np.ones(2, np.float32)})
app.train(lambda model, ctx: ({"w": model["w"] * ctx.config["x"]}, 3, {"seed": ctx.seed}))
