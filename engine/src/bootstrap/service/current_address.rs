//! A core's worker address as it is now, for peers that meet it long after it has opened.

use crate::names::FabricKind;
use crate::transport::net::driver::AddressSource;
use crate::transport::{Net, TransportAddress, WorkerAddress};

pub(crate) struct CurrentAddress {
    as_opened: WorkerAddress,
    sources: Vec<(FabricKind, AddressSource)>,
}

impl CurrentAddress {
    pub fn new(as_opened: WorkerAddress, nets: &[Net]) -> CurrentAddress {
        let source =
            |net: &Net| Some((net.driver().properties().kind, net.driver().address_source()?));
        CurrentAddress { as_opened, sources: nets.iter().filter_map(source).collect() }
    }

    /// It lists the host's interfaces, so it is slow.
    pub fn get(&self) -> WorkerAddress {
        let mut address = self.as_opened.clone();
        for (fabric, source) in &self.sources {
            if let Some((reach, bytes)) = source() {
                address.transport_addresses[*fabric as usize] =
                    Ok(TransportAddress::new(reach, bytes));
            }
        }
        address
    }
}
