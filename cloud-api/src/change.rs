//! Human-readable descriptions of what a provider did or would do.

use std::fmt;

/// Whether a call may write to the cloud.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Make the changes, and report those that were made.
    Apply,
    /// Write nothing, and report the changes that [`Mode::Apply`] would make.
    DryRun,
}

/// What happens to a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Action {
    /// It is created.
    Create,
    /// It is changed in place.
    Update,
    /// It is removed.
    Delete,
}

/// How a change affects the clients of a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Impact {
    /// Clients are not affected.
    None,
    /// Some traffic that gets through today will not.
    InterruptsTraffic,
    /// The Service gets another address or loses its own.
    ChangesAddress,
}

/// A step on a request's path to the Nodes, in the order in which `doctor service` checks them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Part {
    /// The load balancer and its address.
    Address,
    /// The rules that admit clients and health checks.
    Firewall,
    /// The listener or rule that forwards a port's traffic.
    Listener,
    /// The health check.
    Probe,
    /// The Nodes behind the load balancer.
    Members,
}

/// One value that differs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct FieldChange {
    /// The cloud's name for the field.
    pub name: String,
    /// The value before; empty if there was none.
    pub old: String,
    /// The value after; empty if there is none.
    pub new: String,
}

/// One change to one cloud resource. It is for display only, and is never applied.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Change {
    /// What happens.
    pub action: Action,
    /// The kind of resource in plain words, such as `target group`.
    pub kind: String,
    /// The resource's name, or its id if it has none.
    pub name: String,
    /// The values that differ.
    pub fields: Vec<FieldChange>,
    /// How it affects clients.
    pub impact: Impact,
    /// The step of a request's path that it concerns, if any.
    pub part: Option<Part>,
}

impl Change {
    /// A change without fields or impact.
    pub fn new(action: Action, kind: impl Into<String>, name: impl Into<String>) -> Self {
        let kind = kind.into();
        let name = name.into();
        Self { action, kind, name, fields: Vec::new(), impact: Impact::None, part: None }
    }

    /// Adds a field, unless the old and the new value are equal.
    #[must_use]
    pub fn field(mut self, name: &str, old: impl fmt::Display, new: impl fmt::Display) -> Self {
        let old = old.to_string();
        let new = new.to_string();
        if old != new {
            self.fields.push(FieldChange { name: name.to_owned(), old, new });
        }
        self
    }

    /// Sets the impact.
    #[must_use]
    pub fn impact(mut self, impact: Impact) -> Self {
        self.impact = impact;
        self
    }

    /// Sets the part.
    #[must_use]
    pub fn part(mut self, part: Part) -> Self {
        self.part = Some(part);
        self
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Create => "create",
            Self::Update => "update",
            Self::Delete => "delete",
        })
    }
}

impl fmt::Display for FieldChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, old, new } = self;
        match (old.is_empty(), new.is_empty()) {
            (true, _) => write!(f, "{name}: {new}"),
            (_, true) => write!(f, "{name}: {old} -> (none)"),
            _ => write!(f, "{name}: {old} -> {new}"),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.action, self.kind, self.name)?;
        if !self.fields.is_empty() {
            let fields: Vec<_> = self.fields.iter().map(ToString::to_string).collect();
            write!(f, " ({})", fields.join("; "))?;
        }
        Ok(())
    }
}

/// A problem that did not stop the sync. It becomes a Warning event.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Warning {
    /// The event's reason, in `UpperCamelCase`.
    pub reason: &'static str,
    /// What is wrong and what to do.
    pub message: String,
    /// Whether the load balancer lacks something that the Service asks for, and so is not ready.
    pub is_unmet: bool,
}

impl Warning {
    /// A warning with the given event reason.
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), is_unmet: false }
    }

    /// A warning that the load balancer does not match the Service, and that a retry will not help.
    pub fn unmet(reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_unmet: true, ..Self::new(reason, message) }
    }
}
