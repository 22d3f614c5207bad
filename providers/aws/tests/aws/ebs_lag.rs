//! The EBS driver with stale reads, stuck states and EC2's rate limits.

use std::time::Duration;

use cloud_api::{Attachment, ErrorKind, Values};
use cloud_conformance::Rig;
use cloud_conformance::disks::{connect, kind, request, values};
use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::storage::MockStorage;
use cloud_mocks::tap::Fault;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use crate::ebs::rig;
use crate::scene::lag;

const LAG: Duration = Duration::from_secs(300);

fn device(rig: &Rig<MockAws>, id: &str) -> String {
    let disk = rig.cloud.disks().into_iter().find(|disk| disk.id == id).unwrap();
    disk.attached[0].1.clone()
}

#[tokio::test]
async fn a_new_process_gives_no_volume_the_device_name_that_a_stale_read_shows() {
    let mut rig = rig().await;
    let machine = rig.cloud.launch();
    let (node, before) = (rig.cloud.node_id(&machine), connect(&rig).await);
    let a = before.create(&request("pvc-a", 1, &machine)).await.unwrap().id;
    let b = before.create(&request("pvc-b", 1, &machine)).await.unwrap().id;
    before.attach(&Attachment::new(&a, &node)).await.unwrap();
    let former = device(&rig, &a);
    lag(&mut rig, LAG).await;
    let briefly = Duration::from_secs(5);
    assert!(timeout(briefly, before.detach(&a, &node)).await.is_err());
    sleep(briefly).await;
    // From here on, stale reads show A at its former device name, which is now given to B by hand.
    rig.cloud.attach_volume(&b, &machine, &former);
    rig.cloud.attach_volume(&a, &machine, "/dev/xvdab");

    let context = connect(&rig).await.attach(&Attachment::new(&a, &node)).await.unwrap();

    assert_eq!(context, values(&[("devicePath", "/dev/xvdab")]));
}

#[tokio::test]
async fn a_volume_that_reads_do_not_show_yet_is_created_and_is_never_called_missing() {
    let mut rig = rig().await;
    let machine = rig.cloud.launch();
    lag(&mut rig, LAG).await;
    let (disks, other) = (connect(&rig).await, connect(&rig).await);
    let wanted = request("pvc-1", 1, &machine);
    let look = async {
        sleep(Duration::from_secs(5)).await;
        other.find(&rig.cloud.disks()[0].id).await
    };

    let (created, found) = tokio::join!(disks.create(&wanted), look);

    assert_eq!(created.unwrap().id, rig.cloud.disks()[0].id);
    assert_eq!(kind(found), ErrorKind::Busy);
    assert_eq!(kind(other.find("vol-0badf00d").await), ErrorKind::Busy);
    assert_eq!(kind(other.find("vol-unknown").await), ErrorKind::NotFound);
    sleep(LAG).await;
    assert_eq!(kind(other.find("vol-0badf00d").await), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_restart_within_the_lag_takes_no_second_snapshot() {
    let mut rig = rig().await;
    let wanted = request("pvc-1", 1, &rig.cloud.launch());
    let id = connect(&rig).await.create(&wanted).await.unwrap().id;
    lag(&mut rig, LAG).await;
    let none = Values::new();
    let first = connect(&rig).await.snapshot("snapshot-1", &id, &none).await.unwrap();

    let second = connect(&rig).await.snapshot("snapshot-1", &id, &none).await.unwrap();

    assert_eq!((first.id, rig.cloud.tap().count("CreateSnapshot")), (second.id, 1));
}

#[tokio::test]
async fn a_new_process_does_not_wait_to_use_a_volume_that_it_has_created() {
    let mut rig = rig().await;
    rig.setup.read_lag = LAG;
    let (machine, disks, began) = (rig.cloud.launch(), connect(&rig).await, Instant::now());
    let node = rig.cloud.node_id(&machine);
    let id = disks.create(&request("pvc-1", 1, &machine)).await.unwrap().id;
    rig.cloud.tap().fail("AttachVolume", 1, Fault::LoseReply);

    let context = disks.attach(&Attachment::new(&id, &node)).await.unwrap();
    disks.snapshot("snapshot-1", &id, &Values::new()).await.unwrap();
    disks.modify(&id, &values(&[("type", "gp3")])).await.unwrap();

    assert_eq!(context["devicePath"], device(&rig, &id));
    assert!(began.elapsed() < Duration::from_secs(10), "{:?}", began.elapsed());
}

#[tokio::test]
async fn after_a_device_name_has_stuck_the_retry_takes_another() {
    let rig = rig().await;
    let (machine, disks) = (rig.cloud.launch(), connect(&rig).await);
    let id = disks.create(&request("pvc-1", 1, &machine)).await.unwrap().id;
    let attachment = Attachment::new(&id, rig.cloud.node_id(&machine));
    rig.cloud.stick_device_name("/dev/xvdaa");

    assert_eq!(kind(disks.attach(&attachment).await), ErrorKind::Transient);

    assert_eq!(disks.attach(&attachment).await, Ok(values(&[("devicePath", "/dev/xvdab")])));
}

#[tokio::test]
async fn three_hundred_creates_beside_three_hundred_attaches_go_as_fast_as_the_buckets_allow() {
    let mut rig = rig().await;
    let machines: Vec<_> = (0..15).map(|_| rig.cloud.launch()).collect();
    let disks = connect(&rig).await;
    let prepare = async |n: usize| {
        let machine = &machines[n % machines.len()];
        let id = disks.create(&request(&format!("old-{n}"), 1, machine)).await.unwrap().id;
        Attachment::new(id, rig.cloud.node_id(machine))
    };
    let attachments = join_all((0..300).map(prepare)).await;
    rig.make_harsh(Harshness::SEARCH).await;
    rig.cloud.tap().set_latency(Duration::from_millis(50));
    let requests: Vec<_> =
        (0..300).map(|n| request(&format!("new-{n}"), 1, &machines[0])).collect();
    let (disks, began) = (connect(&rig).await, Instant::now());

    let (created, attached) = tokio::join!(
        join_all(requests.iter().map(|request| disks.create(request))),
        join_all(attachments.iter().map(|attachment| disks.attach(attachment))),
    );

    // AttachVolume has the smaller bucket: 50 calls, and 5 more each second.
    let allowed = (300.0 - 50.0) / 5.0;
    let ratio = began.elapsed().as_secs_f64() / allowed;
    println!("300 creates beside 300 attaches: {:?}, {ratio:.3} times the least", began.elapsed());
    assert!(created.iter().all(Result::is_ok) && attached.iter().all(Result::is_ok));
    assert!(ratio <= 1.1, "{ratio}");
    assert!(rig.cloud.tap().calls().iter().all(|call| call.status != 503));
}
