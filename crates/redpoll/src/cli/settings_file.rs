//! `--settings FILE`: turns a TOML file's keys into flags, so that clap stays the one definition of each.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use redpoll_sys::{Error, text};
use redpoll_tensor::Data;
use serde_json::Value as Json;
use toml::{Table, Value as Toml};

use super::{Result, run};

const FLAG: &str = "settings";
const MAX_BYTES: usize = 1 << 20;
/// The flags whose value is an entry of a config. The command line's are added to the file's.
const CONFIGS: [&str; 2] = ["config", "set"];
/// The flags of one word that protect a site.
const PROTECTIVE: [&str; 6] = ["apps", "audit", "budget", "peers", "privacy", "secure"];
/// The commands that can use a run's file. They ignore the flags that only `run` has, unless a flag is
/// protective.
const BESIDE_A_RUN: [&str; 2] = ["ask", "evaluate"];

/// `arguments` with the flags of their `--settings` file, if they name one. Only then is `define`
/// called, which builds the definition of all commands.
pub(super) fn expand(define: fn() -> Command, arguments: &[OsString]) -> Result<Vec<OsString>> {
    let is_the_flag = |it: &&OsString| it.as_encoded_bytes().starts_with(b"--settings");
    match arguments.iter().take_while(|it| *it != "--").filter(is_the_flag).count() {
        0 => return Ok(arguments.to_vec()),
        1 => {}
        _ => return Err(Error::invalid("--settings takes one file, and is given twice").into()),
    }
    let mut root = define();
    // What is required may be in the file. Any other mistake is found when all is parsed again.
    let Ok(matches) = root.clone().ignore_errors(true).try_get_matches_from(arguments) else {
        return Ok(arguments.to_vec());
    };
    root.build();
    let (mut command, mut given, mut at) = (&root, &matches, 0);
    while let Some((name, inner)) = given.subcommand() {
        let is_the_name = |index: &usize| {
            arguments[*index] == name
                && !["--settings", "--log-format"].iter().any(|it| arguments[index - 1] == *it)
        };
        at = (at + 1..arguments.len()).find(is_the_name).unwrap_or(at);
        (command, given) = (command.find_subcommand(name).unwrap_or(command), inner);
    }
    let path =
        given.try_get_one::<PathBuf>(FLAG).ok().flatten().filter(|_| !command.has_subcommands());
    let Some(path) = path else { return Ok(arguments.to_vec()) };
    let FileArguments { flags, last, positionals } =
        flags_of(&read(path)?, command, given).map_err(|why| Error::invalid(why).in_file(path))?;
    let end = arguments.iter().position(|it| it == "--").unwrap_or(arguments.len()).max(at + 1);
    let (own_flags, own_rest) =
        (&arguments[at + 1..end], arguments.get(end + 1..).unwrap_or_default());
    Ok([&arguments[..=at], &flags, own_flags, &last, &["--".into()], own_rest, &positionals]
        .concat())
}

/// What a file adds to a command line.
struct FileArguments {
    /// They go before the command line's own, whose entries of a config then win.
    flags: Vec<OsString>,
    /// Flags whose value is left out. They go last, so that they take no other argument for that.
    last: Vec<OsString>,
    positionals: Vec<OsString>,
}

fn read(path: &Path) -> Result<Table> {
    let (data, invalid) = (Data::open(path)?, |why: String| Error::invalid(why).in_file(path));
    if data.len() > MAX_BYTES {
        return Err(invalid("a settings file takes at most 1 MiB".into()).into());
    }
    let bytes = data.to_vec()?;
    let (content, _) = text::decode(&bytes);
    // The error's own text quotes the line, which may hold a token.
    Ok(content.parse().map_err(|error: toml::de::Error| {
        let before = content.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let has_a_backslash = content.lines().nth(line - 1).is_some_and(|it| it.contains('\\'));
        let advice = if has_a_backslash { ". Put a path with \\ in single quotes" } else { "" };
        invalid(format!("line {line} is not TOML: {}{advice}", error.message()))
    })?)
}

/// The key that stands for `arg`.
fn key_of(arg: &Arg) -> &str {
    arg.get_long().unwrap_or(arg.get_id().as_str())
}

/// The arguments for those of `table`'s keys that are not `given` already.
fn flags_of(table: &Table, command: &Command, given: &ArgMatches) -> Result<FileArguments, String> {
    let known: Vec<_> =
        command.get_arguments().filter(|arg| !["help", FLAG].contains(&key_of(arg))).collect();
    let (mut flags, mut last, mut positionals, mut seen) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let is_given =
        |arg: &Arg| given.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    // In `redpoll ask --settings FILE describe`, the file has the first argument, and `describe` is the second.
    let lacks_one = command
        .get_positionals()
        .any(|arg| arg.is_required_set() && !is_given(arg) && !table.contains_key(key_of(arg)));
    let is_leading = |arg: &Arg| lacks_one && arg.get_index() == Some(1) && is_given(arg);
    let of_a_run = BESIDE_A_RUN.contains(&command.get_name()).then(run::flags).unwrap_or_default();
    let is_ignored =
        |key: &str| of_a_run.iter().any(|arg| key_of(arg) == key && !run::is_protective(arg));
    for (spelling, value) in table {
        let key = spelling.replace('_', "-");
        let arg = match known.iter().find(|arg| key_of(arg) == key) {
            Some(arg) => arg,
            None if is_ignored(&key) => {
                // A `secure` or a `privacy` below `[asynchronous]` must not be ignored with that table.
                if let Toml::Table(entries) = value {
                    check_not_misplaced(entries, &Vec::from_iter(&of_a_run))
                        .map_err(|why| format!("{key} {why}"))?;
                }
                continue;
            }
            None => return Err(unknown(&key, value, command, &known)),
        };
        if seen.contains(&key) {
            return Err(format!("{key} comes twice"));
        }
        let values = values_of(arg, value, &known).map_err(|why| format!("{key} {why}"))?;
        let is_overridden = is_given(arg) && !CONFIGS.contains(&&*key);
        for value in values.into_iter().filter(|_| !is_overridden || is_leading(arg)) {
            match (arg.get_index(), value) {
                (_, value) if is_leading(arg) => flags.insert(0, value.unwrap_or_default().into()),
                (Some(index), value) => positionals.push((index, value.unwrap_or_default())),
                (None, Some(value)) => flags.push(format!("--{key}={value}").into()),
                (None, None) if arg.get_action().takes_values() => {
                    last.push(format!("--{key}").into())
                }
                (None, None) => flags.push(format!("--{key}").into()),
            }
        }
        seen.push(key);
    }
    positionals.sort_by_key(|(index, _)| *index);
    let positionals = positionals.into_iter().map(|(_, value)| value.into()).collect();
    Ok(FileArguments { flags, last, positionals })
}

fn unknown(key: &str, value: &Toml, command: &Command, known: &[&Arg]) -> String {
    let likeness =
        |arg: &&&Arg| (strsim::jaro_winkler(&key.to_lowercase(), key_of(arg)) * 1000.0) as u32;
    let advice = match known.iter().max_by_key(likeness).filter(|arg| likeness(arg) > 800) {
        _ if key == command.get_name() && value.is_table() => {
            "its keys go at the top of the file, in no section".into()
        }
        Some(arg) => format!("did you mean {}?", key_of(arg)),
        None => "a key is a flag without its dashes, as --help lists them".into(),
    };
    let name = command.get_bin_name().unwrap_or_default();
    format!("`{name}` has no setting {}: {advice}", text::visible(key))
}

/// The value of each time that `arg` is to be given; `None` for the flag alone.
fn values_of(arg: &Arg, value: &Toml, known: &[&Arg]) -> Result<Vec<Option<String>>, String> {
    let (takes_values, is_config) =
        (arg.get_action().takes_values(), CONFIGS.contains(&key_of(arg)));
    let may_stand_alone =
        arg.get_num_args().is_some_and(|count| count.min_values() == 0) && !arg.is_positional();
    let repeats =
        matches!(arg.get_action(), ArgAction::Append) && arg.get_value_delimiter().is_none();
    let one = |text: String| Ok(vec![Some(text)]);
    match value {
        Toml::Boolean(false) if may_stand_alone => Ok(Vec::new()),
        Toml::Boolean(true) if may_stand_alone => Ok(vec![None]),
        _ if !takes_values => Err("is true or false, without quotes".into()),
        Toml::Boolean(_) => Err("takes a value, not true or false".into()),
        Toml::Table(entries) if is_config => {
            check_not_misplaced(entries, known)?;
            one(json_of(value)?.to_string())
        }
        Toml::Table(entries) => {
            check_not_misplaced(entries, known)?;
            one(pairs_of("", entries)?.join(","))
        }
        Toml::Array(items) if repeats => items.iter().map(|item| text_of(item).map(Some)).collect(),
        Toml::Array(items) => {
            let items = items.iter().map(text_of).collect::<Result<Vec<_>, _>>()?;
            let is_a_list = arg.get_value_delimiter().is_some() || key_of(arg) == "clients";
            match &items[..] {
                _ if !is_a_list => Err("takes one value, not a list".into()),
                _ if items.iter().any(|item| item.contains(',')) => {
                    Err("has an item with a comma".into())
                }
                [only]
                    if key_of(arg) == "clients"
                        && only.trim_end_matches('+').parse::<u64>().is_ok() =>
                {
                    Err(format!("has only {only}, which would be read as a count"))
                }
                _ => one(items.join(",")),
            }
        }
        scalar => one(text_of(scalar)?),
    }
}

/// In TOML, all that follows `[set]` belongs to that table. A rule that is added at the file's end would
/// then be off, without a word.
fn check_not_misplaced(entries: &Table, known: &[&Arg]) -> Result<(), String> {
    let rules = known.iter().map(|arg| key_of(arg));
    let rules: Vec<_> = rules.filter(|it| it.contains('-') || PROTECTIVE.contains(it)).collect();
    let misplaced = entries.keys().find_map(|key| {
        let plain = key.replace('_', "-").to_lowercase();
        // The line may be misspelt too: by one letter for every five, and two at most.
        let is_meant = |rule: &&&str| strsim::osa_distance(&plain, rule) <= (rule.len() / 5).min(2);
        Some((text::visible(key), rules.iter().find(is_meant)?))
    });
    match misplaced {
        Some((key, rule)) => Err(format!(
            "holds {key}, which looks like the setting {rule}: move that line above the first [section]. If an entry is meant, write the entries as a list of \"KEY=VALUE\""
        )),
        None => Ok(()),
    }
}

fn text_of(value: &Toml) -> Result<String, String> {
    match value {
        Toml::String(text) => Ok(text.clone()),
        Toml::Integer(number) => Ok(number.to_string()),
        Toml::Float(number) => Ok(format!("{number:?}")),
        Toml::Boolean(truth) => Ok(truth.to_string()),
        other => Err(format!("can't hold this {}", other.type_str())),
    }
}

/// `KEY=VALUE` for each of `entries`. The keys of inner tables are joined with dots.
fn pairs_of(prefix: &str, entries: &Table) -> Result<Vec<String>, String> {
    let pairs = entries.iter().map(|(key, value)| match value {
        Toml::Table(inner) => pairs_of(&format!("{prefix}{key}."), inner),
        scalar => Ok(vec![format!("{prefix}{key}={}", text_of(scalar)?)]),
    });
    Ok(pairs.collect::<Result<Vec<_>, _>>()?.concat())
}

fn json_of(value: &Toml) -> Result<Json, String> {
    Ok(match value {
        Toml::String(text) => text.as_str().into(),
        Toml::Integer(number) => (*number).into(),
        Toml::Float(number) if number.is_finite() => (*number).into(),
        Toml::Float(number) => return Err(format!("can't hold {number}")),
        Toml::Boolean(truth) => (*truth).into(),
        Toml::Datetime(time) => time.to_string().into(),
        Toml::Array(items) => Json::Array(items.iter().map(json_of).collect::<Result<_, _>>()?),
        Toml::Table(entries) => {
            let entries = entries.iter().map(|(key, value)| Ok((key.clone(), json_of(value)?)));
            Json::Object(entries.collect::<Result<_, String>>()?)
        }
    })
}
