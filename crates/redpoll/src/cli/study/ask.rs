//! `redpoll ask`: calls a query, and prints the sum of its values.

use std::ffi::OsString;

use redpoll_sys::text;
use serde_json::json;

use super::flags::StudyFlags;
use super::show;
use crate::cli::log::note;
use crate::cli::output::{self, counted};
use crate::cli::values::parse_value;
use crate::cli::{CommandHost, Result};
use crate::{RunError, Value};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(in crate::cli) struct AskArguments {
    /// The Python file of the app, FILE:NAME if it has several, or a Flower project's folder
    app: OsString,
    /// The query's name
    name: String,
    /// The value to pass to the query, as JSON or text [default: None]
    #[arg(long)]
    value: Option<String>,
    /// Print each client's value in place of their sum
    #[arg(long)]
    each: bool,
    #[command(flatten)]
    flags: StudyFlags,
}

pub(in crate::cli) fn ask(arguments: AskArguments, host: &dyn CommandHost) -> Result {
    let (as_json, value) = (arguments.flags.json, arguments.value.as_deref().map(parse_value));
    if matches!(&value, Some(Value::Str(text)) if text.starts_with(['{', '['])) {
        note!("--value is not JSON, so the query gets it as text");
    }
    let mut run = arguments.flags.open(&arguments.app, false, host)?;
    if arguments.each && run.terms().any() {
        return Err(
            format!("--each needs each client's value, and the run has {}", run.terms()).into()
        );
    }
    let replies = run.ask(&arguments.name, value.unwrap_or_default())?;
    let sum = match (!arguments.each).then(|| replies.sum()).transpose() {
        Err(RunError::NoSum(_)) => {
            note!("the values can't be summed, so here is each client's");
            None
        }
        other => other?,
    };
    let (clients, mut each) = (replies.clients()?, Vec::new());
    for client in clients.iter().filter(|_| sum.is_none()) {
        each.push((client.as_str(), replies.value(client)?.unwrap_or_default()));
    }
    let (field, heading, shown) = match sum {
        Some(sum) => ("sum", format!("sum of {}", counted(clients.len(), "client")), sum),
        None => ("values", "value".into(), Value::dict(each)),
    };
    if as_json {
        let failures = replies.failures()?;
        return output::json(
            &json!({field: show::json(&shown), "clients": clients, "failures": failures}),
        );
    }
    output::table([&text::line(&arguments.name), &heading], &[], show::rows("", &shown));
    Ok(())
}
