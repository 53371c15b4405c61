//! Cores of one process in two network namespaces.

use std::fs::File;
use std::os::fd::AsFd;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::*;
use crate::transport::net::driver::{OpenParameters, Opened};

over! { [xdp]: nearly_all_datagrams_go_past_the_kernel }

/// Sockets, and threads that a fabric starts, stay in the namespace that they were made in.
pub(super) fn open(is_odd: bool, wants_xdp: bool, parameters: &OpenParameters<'_>) -> Opened {
    let open = || {
        let folder = std::env::var("VETH_NAMESPACES").expect("run this within scripts/veth");
        let namespace = File::open(format!("{folder}/{}", if is_odd { "b" } else { "a" })).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        crate::transport::net::driver::open(
            FabricKind::Udp,
            &OpenParameters { wants_xdp, is_one_stack: false, ..parameters.clone() },
        )
    };
    std::thread::scope(|scope| scope.spawn(open).join().unwrap())
}

fn nearly_all_datagrams_go_past_the_kernel(over: Over) {
    over.job(2, move |core| {
        (0..20_000).try_for_each(|_| meet(core))?;
        let counts =
            [Counter::XdpSent, Counter::XdpReceived].map(|counter| core.counters().get(counter));
        match over.carrier(core) {
            FabricKind::Udp => assert_eq!(counts, [0, 0]),
            // The kernel picks a queue by a hash.
            _ => assert!(
                counts[0] > 10_000 && (counts[1] > 10_000 || over == Over::XdpAndUdp),
                "{counts:?}"
            ),
        }
        Ok(())
    });
}
