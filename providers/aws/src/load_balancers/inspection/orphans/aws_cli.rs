//! Command lines for the AWS CLI.

use std::fmt::Display;

use cloud_api::{Orphan, OrphanCheck};
use serde_json::Value;

pub(super) struct AwsCli<'a> {
    pub region: &'a str,
    pub profile: Option<&'a str>,
}

impl AwsCli<'_> {
    fn command<'a>(&'a self, arguments: &[&'a str]) -> Vec<&'a str> {
        let mut words = [&["aws"], arguments, &["--region", self.region]].concat();
        words.extend(self.profile.iter().flat_map(|profile| ["--profile", profile]));
        words
    }

    pub fn orphan(
        &self,
        kind: &str,
        name: impl Display,
        evidence: &str,
        arguments: &[&str],
    ) -> Orphan {
        Orphan::new(kind, name, evidence, &self.command(arguments))
    }

    /// Passes if the JMESPath `query` is true of the answer. With JSON output the CLI applies it to
    /// all pages together.
    pub fn check(&self, arguments: &[&str], query: &str, otherwise: impl Display) -> OrphanCheck {
        let arguments = [arguments, &["--output", "json", "--query", query]].concat();
        OrphanCheck::new(&self.command(&arguments), otherwise)
    }
}

/// A value as a JMESPath literal. No text in it can end the literal.
pub(super) fn literal(value: impl Into<Value>) -> String {
    format!("`{}`", value.into().to_string().replace('`', "\\u0060"))
}
