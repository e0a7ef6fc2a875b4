
import numpy as np, redpoll

app = redpoll.App(name="sample")
app.init(lambda ctx: {"w": np.zeros(2, np.float32)})
app.test(lambda model, ctx: {"w": model["w"][0]})

@app.train
def train(model, ctx):
    ctx.state["sum"] = ctx.state.get("sum", 0) + ctx.round
    return {"w": model["w"] + ctx.state["sum"]}, 1
