//! Opening a core that joins no job.

use std::sync::Arc;

use super::joined::Joined;
use super::setup::{check_sandbox, idle_under};
use super::site::Site;
use super::survey::Survey;
use super::worker::start_worker;
use crate::config::Config;
use crate::error::Result;
use crate::names::Rank;
use crate::protocol::collective::Layout;
use crate::sys;
use crate::topology::{Quota, place};
use crate::transfer::Limits;
use crate::transport::net::driver;
use crate::transport::{Added, AddressVector, Derived};
use crate::wire::key::Key;

/// Nobody knows how many peers there will be. Rings and credit are sized for so many.
const LOCAL_PEERS: usize = 16;
const PEERS: u32 = 128;

pub(crate) fn open(config: Config) -> Result<Joined> {
    let mut settings = config.parse()?;
    let survey = Survey::of_this_host(&settings)?;
    let interfaces = sys::interfaces::interfaces().into_iter().map(|interface| interface.name);
    survey.check_devices(&settings, interfaces)?;
    let mut places = place(&survey.machine, &[&survey.demand(&config)], 0, None);
    let quota = sys::cgroup::cpu_quota().and_then(|quota| Quota::of(quota, 1, survey.cpus.len()));
    idle_under(quota, &mut settings, &mut places);
    let secret = sys::random()?;
    let Derived { socket, job_id } = Derived::of(&secret);
    let site = Arc::new(Site {
        mask: survey.cpus.as_slice().into(),
        config,
        settings,
        survey,
        local_peers: LOCAL_PEERS,
        neighbours: 1,
        remote_peers: PEERS as usize,
        limits: Limits::for_peers(PEERS),
        needs_network: false,
        is_one_stack: false,
        job_id,
        socket: Some(socket),
    });
    check_sandbox(&site)?;
    let opening = site.open(Rank(0), places.swap_remove(0), &driver::open)?;
    let key = Key::new(&sys::random::<16>()?);
    let addresses = Arc::new(AddressVector::new(vec![opening.address.clone()], key));
    let mut joined =
        start_worker(opening, &site, &addresses, Arc::new(Layout::of_job(&addresses)))?;
    joined.identity.open_networks(&mut joined.owner, &joined.thread.signals)?;
    let added = Added::new(secret, joined.identity.address.clone());
    joined.owner.enter().engine.transport.table.job.added = Some(added.into());
    Ok(joined)
}
