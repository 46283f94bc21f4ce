//! Gives a command to each action that [`actions::for_each`] lists.

use std::io::Write;

use anyhow::{Result, bail};
use clap::{ArgMatches, Args, Command, FromArgMatches, Subcommand};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::output::{outln, sanitize, spinner};
use super::remote::{Remote, examples};
use crate::ops::actions::{self, Action, Visitor};

struct Declared {
    command: Command,
    run: fn(ArgMatches) -> LocalBoxFuture<'static, Result<()>>,
}

impl Visitor for Vec<Declared> {
    fn visit<A: Action>(&mut self) {
        let usages: Vec<_> = A::EXAMPLES
            .iter()
            .map(|arguments| format!("{} {arguments}", A::NAME).trim_end().to_owned())
            .collect();
        let command = Remote::augment_args(A::augment_args(Command::new(A::NAME)));
        self.push(Declared {
            command: command.about(A::ABOUT).after_help(examples(&usages)),
            run: |matches| run::<A>(matches).boxed_local(),
        });
    }
}

fn declared() -> impl Iterator<Item = Declared> {
    let mut all = Vec::new();
    actions::for_each(&mut all);
    all.into_iter()
}

/// The name and the arguments of the action that was asked for.
pub struct ActionCommand(String, ArgMatches);

impl ActionCommand {
    pub async fn run(self) -> Result<()> {
        match declared().find(|action| action.command.get_name() == self.0) {
            Some(action) => (action.run)(self.1).await,
            None => bail!("there is no command {}", self.0),
        }
    }
}

impl FromArgMatches for ActionCommand {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let (name, arguments) = matches
            .subcommand()
            .ok_or(clap::Error::new(clap::error::ErrorKind::MissingSubcommand))?;
        Ok(Self(name.into(), arguments.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

impl Subcommand for ActionCommand {
    fn augment_subcommands(command: Command) -> Command {
        command.subcommands(declared().map(|action| action.command))
    }

    fn augment_subcommands_for_update(command: Command) -> Command {
        Self::augment_subcommands(command)
    }

    fn has_subcommand(name: &str) -> bool {
        declared().any(|action| action.command.get_name() == name)
    }
}

async fn run<A: Action>(matches: ArgMatches) -> Result<()> {
    let action = A::from_arg_matches(&matches)?;
    let api = Remote::from_arg_matches(&matches)?.client()?;
    let spinner = spinner("Waiting for the relay");
    let reply = api.post::<A::Output>(A::NAME, &action).await?;
    drop(spinner);
    let summary = action.summary(&reply.value);
    if api.unless_json(reply)?.is_some() {
        summary
            .sentences
            .iter()
            .try_for_each(|sentence| outln!("{}", sanitize(sentence)))?;
        summary
            .items
            .iter()
            .try_for_each(|item| outln!("  {}", sanitize(item)))?;
        summary
            .caveats
            .iter()
            .try_for_each(|caveat| outln!("{}", sanitize(caveat)))?;
        for warning in &summary.warnings {
            writeln!(std::io::stderr(), "warning: {}", sanitize(warning))?;
        }
    }
    summary
        .failure
        .map_or(Ok(()), |failure| bail!(sanitize(&failure)))
}
