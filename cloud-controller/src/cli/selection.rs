//! `--controllers`: which controllers run.

/// One of the manager's control loops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Controller {
    Service,
    Node,
    Lifecycle,
    Route,
    Tagging,
    Ipam,
}

impl Controller {
    const ALL: [Self; 6] =
        [Self::Service, Self::Node, Self::Lifecycle, Self::Route, Self::Tagging, Self::Ipam];

    /// Its full name and its alias.
    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Service => ["service-lb-controller", "service"],
            Self::Node => ["cloud-node-controller", "cloud-node"],
            Self::Lifecycle => ["cloud-node-lifecycle-controller", "cloud-node-lifecycle"],
            Self::Route => ["node-route-controller", "route"],
            Self::Tagging => ["tagging-controller", "tagging"],
            Self::Ipam => ["node-ipam-controller", "node-ipam"],
        }
    }

    pub fn name(self) -> &'static str {
        self.names()[0]
    }

    /// The account that it writes as under `--use-service-account-credentials`.
    pub fn account(self) -> &'static str {
        match self {
            Self::Service => "service-controller",
            Self::Node | Self::Lifecycle | Self::Ipam => "node-controller",
            Self::Route => "route-controller",
            Self::Tagging => "tagging-controller",
        }
    }

    /// The source that its events name.
    pub fn event_source(self) -> &'static str {
        match self {
            Self::Service | Self::Tagging => self.account(),
            Self::Node | Self::Lifecycle => self.name(),
            Self::Route => "route_controller",
            Self::Ipam => "cidrAllocator",
        }
    }
}

/// One entry of `--controllers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Defaults,
    Set(Controller, bool),
    Blank,
}

pub(super) fn parse(entry: &str) -> Result<Choice, String> {
    let entry = entry.trim();
    let (name, on) = entry.strip_prefix('-').map_or((entry, true), |name| (name, false));
    match Controller::ALL.into_iter().find(|controller| controller.names().contains(&name)) {
        Some(controller) => Ok(Choice::Set(controller, on)),
        None if entry == "*" => Ok(Choice::Defaults),
        None if entry.is_empty() => Ok(Choice::Blank),
        None => {
            let known = Controller::ALL.map(|controller| controller.names()[1]);
            Err(format!("the known controllers are: {}", known.join(", ")))
        }
    }
}

/// The first entry that names `controller` decides. Without one, `*` does.
pub(super) fn is_on(choices: &[Choice], controller: Controller) -> bool {
    let named = choices.iter().find_map(|choice| match *choice {
        Choice::Set(named, on) if named == controller => Some(on),
        _ => None,
    });
    named.unwrap_or(controller != Controller::Tagging && choices.contains(&Choice::Defaults))
}
