//! One change of a cluster, as a trial for the search over crash points.

use std::cell::OnceCell;

use cloud_mocks::harsh::Harshness;
use cloud_mocks::inspect::{Facts, Inspect, Paging};
use cloud_mocks::tap::Tap;
use tokio::time::sleep;

use super::process::Process;
use super::world::{Saved, Target, World};
use super::{Layout, Trial, Violation};

type Edit<C> = Box<dyn Fn(&mut World<C>)>;

/// A fully synced cluster and a change to it.
///
/// It starts with two Nodes, a Service `bystander` on port 80, and resources that others own.
pub struct Scenario<C: Inspect> {
    target: Target<C>,
    bystander: bool,
    beside: fn(&C),
    given: Vec<Edit<C>>,
    when: Edit<C>,
    meanwhile: Edit<C>,
    pub(super) sabotage: Edit<C>,
    /// A deliberately wrong change to make once the controllers are idle.
    pub(super) afterwards: Option<Edit<C>>,
    /// The world before the change, and its facts before anything was `given`.
    start: OnceCell<(Saved<C>, Facts)>,
    restores: bool,
    pub(super) layout: Option<Layout>,
}

impl<C: Inspect> Scenario<C> {
    /// A scenario in which nothing happens yet.
    pub fn on(target: Target<C>) -> Self {
        Self {
            target,
            bystander: true,
            beside: |_| {},
            given: Vec::new(),
            when: Box::new(|_| {}),
            meanwhile: Box::new(|_| {}),
            sabotage: Box::new(|_| {}),
            afterwards: None,
            start: OnceCell::new(),
            restores: false,
            layout: None,
        }
    }

    /// Leaves out the Service `bystander`, so that shared resources are created and deleted too.
    pub fn alone(self) -> Self {
        Self { bystander: false, ..self }
    }

    /// Tells the judge how the target spreads Services and Nodes over several load balancers.
    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..self }
    }

    /// Adds resources that the user owns.
    pub fn beside(self, beside: fn(&C)) -> Self {
        Self { beside, ..self }
    }

    /// Adds an edit that is fully synced before the search begins.
    pub fn given(mut self, edit: impl Fn(&mut World<C>) + 'static) -> Self {
        self.given.push(Box::new(edit));
        self
    }

    /// Sets the change whose calls are searched.
    pub fn when(self, edit: impl Fn(&mut World<C>) + 'static) -> Self {
        Self { when: Box::new(edit), ..self }
    }

    /// Sets an edit that comes right after the fault, when the change may be half applied.
    pub fn meanwhile(self, edit: impl Fn(&mut World<C>) + 'static) -> Self {
        Self { meanwhile: Box::new(edit), ..self }
    }

    /// Requires the cloud to end as it was before any Service other than `bystander` was created.
    pub fn leaving_nothing(self) -> Self {
        Self { restores: true, ..self }
    }

    /// Searches the crash points. It panics if an invariant breaks.
    pub fn search(self) {
        super::crash_points(&self.settled());
    }

    pub(super) fn settled(self) -> Self {
        let (_, start) = Process::start(async {
            let mut world = World::new(&self.target).await;
            world.add_fixtures(self.bystander, self.beside).await;
            let furnished = world.rig.cloud.facts();
            for edit in &self.given {
                edit(&mut world);
                world.rest().await.expect("what is given is settled");
            }
            (world.save(), furnished)
        });
        Self { start: start.into(), ..self }
    }

    /// The fully synced world, without running controllers.
    pub(super) async fn world(&self, harshness: Option<Harshness>, paging: Paging) -> World<C> {
        let mut world = World::new(&self.target).await;
        world.set_layout(self.layout);
        (self.sabotage)(&mut world);
        let (saved, _) = self.start.get().expect("the scenario is settled");
        world.resume(saved, harshness, paging).await;
        world
    }
}

impl<C: Inspect> Trial for Scenario<C> {
    type World = World<C>;

    async fn prepare(&self) -> World<C> {
        self.world(Some(Harshness::SEARCH), Paging::Usual).await
    }

    async fn prelude(&self, world: &mut World<C>) {
        world.start(false);
        world.pass().await.expect("the settled world is adopted");
        (self.when)(world);
    }

    fn tap(&self, world: &World<C>) -> Tap {
        world.rig.cloud.tap().clone()
    }

    async fn attempt(&self, world: &mut World<C>) -> Result<(), String> {
        world.pass().await
    }

    fn interlude(&self, world: &mut World<C>) {
        (self.meanwhile)(world);
    }

    async fn restart(&self, world: &mut World<C>) {
        world.restart().await;
    }

    async fn rest(&self, world: &mut World<C>) -> Result<Facts, Violation> {
        let rested = world.rest().await;
        world.violation()?;
        rested.map_err(|why| Violation::new(1, format!("it does not come to rest: {why}")))?;
        if let Some(edit) = &self.afterwards {
            edit(world);
            sleep(world.rig.setup.read_lag).await;
        }
        self.state(world)
    }

    fn state(&self, world: &World<C>) -> Result<Facts, Violation> {
        let mut state = world.state()?;
        if let Some((_, furnished)) = self.start.get().filter(|_| self.restores) {
            Violation::unless_same(2, furnished, &state)?;
        }
        if let Some(layout) = self.layout {
            (layout.forget_past)(&mut state);
        }
        Ok(state)
    }
}
