//! SCAFFOLD as a round of your own, on four clients whose losses disagree, in worker processes.
//!
//!     cargo run --example scaffold
//!
//! Client i has the loss aᵢ/2 · (x − bᵢ)². With many local steps, FedAvg ends far from the minimum of
//! their sum. SCAFFOLD's controls take out each client's drift.

use redpoll::metrics::Sum;
use redpoll::{
    App, AppRound, Context, Dict, LocalRunner, Model, Roster, Run, Server, ServerCall, Settings,
    Tensor, Update, UserError, Value,
};

const LOSSES: [(f64, f64); 4] = [(1.0, 0.0), (2.0, 1.0), (4.0, 2.0), (8.0, 8.0)];
const STEPS: u32 = 20;
const RATE: f64 = 0.02;

fn model_of(x: f64) -> Result<Model, UserError> {
    Ok(Model::new([("x", Tensor::new(&[], vec![x])?)])?)
}

fn x_of(model: &Model) -> Result<f64, UserError> {
    Ok(model.get("x").ok_or("the model has no x")?.to_f64()?[0])
}

fn control_in(state: &Dict) -> f64 {
    state.get("control").and_then(Value::as_f64).unwrap_or(0.0)
}

fn train(model: Model, ctx: &mut Context) -> Result<Option<Update>, UserError> {
    let (a, b) = LOSSES[ctx.index.unwrap_or(0)];
    let (shared, own) = (ctx.extra.as_f64().ok_or("no control was sent")?, control_in(&ctx.state));
    let start = x_of(&model)?;
    let end = (0..STEPS).fold(start, |x, _| x - RATE * (a * (x - b) - own + shared));
    let change = (start - end) / (f64::from(STEPS) * RATE) - shared;
    ctx.state.insert("control".into(), (own + change).into());
    let loss = Sum::new(a / 2.0 * (start - b).powi(2));
    Ok(Some(Update::new(model_of(end)?, 1).with_extra(change).with_pooled("loss", loss)))
}

fn scaffold(model: Model, server: &Server) -> Result<Model, UserError> {
    let control = control_in(&server.state()?);
    let replies = server.train(ServerCall::from(model).with_value(control))?;
    let change = replies.sum()?.as_f64().ok_or("the changes are no numbers")?;
    let control = control + change / server.clients()?.len() as f64;
    server.set_state([("control".into(), control.into())].into())?;
    Ok(replies.aggregate()?)
}

fn main() -> Result<(), UserError> {
    let app = App::new("1").init(|_| model_of(0.0)).train(train).round(scaffold);
    app.serve_if_worker();

    let settings = Settings::new(Roster::Count(LOSSES.len()));
    let mut run = Run::new(app, settings, LocalRunner::default())?;
    for round in run.rounds(30) {
        let round = round?;
        println!("round {}: loss {:.6}", round.number, round.metrics["train.loss"]);
    }
    let best =
        LOSSES.iter().map(|(a, b)| a * b).sum::<f64>() / LOSSES.iter().map(|(a, _)| a).sum::<f64>();
    println!("x = {:.4}, and the minimum is at {best:.4}", x_of(run.model())?);
    Ok(())
}
