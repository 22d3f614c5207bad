//! What every provider of cloud-controller needs, whatever its cloud. It has no SDK and no
//! Kubernetes client.
//!
//! | Part | Job |
//! |---|---|
//! | [`Driver`] | Turns a pure [`Reconciler`] into [`cloud_api::LoadBalancers`] |
//! | [`Writer`] | Batches concurrent requests for one resource into one write |
//! | [`bisect`] | Splits a rejected batch until the bad items are isolated |
//! | [`SharedRead`] | Serves concurrent callers from one list call |
//! | [`Overlay`] | Gives read-your-writes on an eventually consistent API |
//! | [`Throttle`] | Keeps a token bucket and a pause for each of the cloud's rate limits |
//! | [`Retry`] | Retries a call with backoff and jitter |
//! | [`VolumeLocks`] | Keeps a volume from being deleted while a call is attaching it |

mod bisection;
mod driver;
mod observed;
mod overlay;
mod retry;
mod shared_read;
mod throttle;
mod volume_locks;
mod writer;

pub use bisection::bisect;
pub use driver::{Driver, Next, Pass, Reconciler, Recovery, Step, Task};
pub use observed::Observed;
pub use overlay::{Overlay, PendingWrite};
pub use retry::{Failure, Retry};
pub use shared_read::{Reading, SharedRead};
pub use throttle::{Limit, Throttle};
pub use volume_locks::VolumeLocks;
pub use writer::{MergedWrite, Writer};
