//! Command lines for the Azure CLI.

use cloud_api::{Orphan, OrphanCheck};
use serde_json::Value;

use crate::resource::Id;
use crate::resource::id::segment;

const VNET: &str = "network vnet";

/// A group of `az` commands, such as `network lb rule`, and the resource that they act on.
pub(super) struct Az<'a> {
    group: &'static str,
    id: &'a Id,
}

impl<'a> Az<'a> {
    pub(super) fn new(group: &'static str, id: &'a Id) -> Self {
        Self { group, id }
    }

    /// Some commands have no `--ids`. A value follows `=`, in case it starts with `-`.
    fn selector(&self) -> Vec<String> {
        let is_in_balancer = self.group.starts_with("network lb ");
        if !is_in_balancer && self.group != VNET {
            return vec!["--ids".into(), self.id.to_string()];
        }
        let mut options = vec![
            format!("--subscription={}", segment(self.id, "subscriptions")),
            format!("--resource-group={}", segment(self.id, "resourceGroups")),
        ];
        if is_in_balancer {
            options.push(format!("--lb-name={}", segment(self.id, "loadBalancers")));
        }
        options.push(format!("--name={}", self.id.last()));
        options
    }

    fn with_command<T>(&self, verb: &str, options: &[&str], make: impl FnOnce(&[&str]) -> T) -> T {
        let selector = self.selector();
        let mut words = vec!["az"];
        words.extend(self.group.split(' '));
        words.push(verb);
        words.extend(selector.iter().map(String::as_str));
        words.extend(options);
        make(&words)
    }

    /// An orphan that `verb` removes.
    pub(super) fn orphan(
        &self,
        kind: &str,
        evidence: &str,
        verb: &str,
        options: &[&str],
    ) -> Orphan {
        self.with_command(verb, options, |words| Orphan::new(kind, self.id.last(), evidence, words))
    }

    pub(super) fn delete(&self, kind: &str, evidence: &str) -> Orphan {
        self.orphan(kind, evidence, "delete", &[])
    }

    /// Passes if the JMESPath `query` is true of the resource.
    pub(super) fn check(&self, query: &str, otherwise: &str) -> OrphanCheck {
        let options = ["--output", "json", "--query", query];
        self.with_command("show", &options, |words| OrphanCheck::new(words, otherwise))
    }
}

/// Passes if no NIC or frontend in the virtual network has the private address.
pub(super) fn is_free(vnet: &Id, address: &str) -> OrphanCheck {
    let option = format!("--ip-address={address}");
    let options = [&option, "--output", "json", "--query", "available"];
    let check = |words: &[&str]| OrphanCheck::new(words, format!("{address} is in use"));
    Az::new(VNET, vnet).with_command("check-ip-address", &options, check)
}

/// A value as a JMESPath literal. No text in it can end the literal.
pub(super) fn literal(value: impl Into<Value>) -> String {
    format!("`{}`", value.into().to_string().replace('`', "\\u0060"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_end_a_literal() {
        assert_eq!(literal("a\"` || `true"), r#"`"a\"\u0060 || \u0060true"`"#);
    }
}
