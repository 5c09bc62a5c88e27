//! One unary call: fenced, with a deadline, measured.

use std::{sync::Arc, time::Duration};

use http::{Uri, uri::PathAndQuery};
use tokio::time::{Instant, timeout};
use tonic::{Code, client::Grpc, codec::CompressionEncoding};
use tonic_prost::ProstCodec;
use tracing::trace;

use super::socket::Channel;
use crate::{
    fence::Fence,
    model::{CallError, Name, code_name},
    telemetry::{Telemetry, logs::GRPC_TARGET},
};

const MAX_REPLY: usize = 256 << 20;

#[derive(Clone)]
pub(super) struct Rpc {
    pub channel: Channel,
    pub timeout: Duration,
    pub fence: Fence,
    pub telemetry: Arc<Telemetry>,
    /// Its name in metrics.
    pub driver: Name,
    pub max_log_length: usize,
}

impl Rpc {
    /// Not fenced yet, since a standby greets its driver too.
    pub fn new(channel: Channel, timeout: Duration, telemetry: Arc<Telemetry>) -> Self {
        Self {
            channel,
            timeout,
            fence: Fence::open(),
            telemetry,
            driver: "unknown-driver".into(),
            max_log_length: usize::MAX,
        }
    }

    /// `migrated` tells whether the volume was translated from an in-tree source.
    pub async fn call<Q, R>(
        &self,
        method: &'static str,
        message: Q,
        migrated: bool,
    ) -> Result<R, CallError>
    where
        Q: prost::Message + 'static,
        R: prost::Message + Default + 'static,
    {
        if !self.fence.permits() {
            return Err(CallError::unreached(
                "this replica does not hold the Lease".into(),
            ));
        }
        let mut request = tonic::Request::new(message);
        request.set_timeout(self.timeout);
        let mut grpc =
            Grpc::with_origin(self.channel.clone(), Uri::from_static("http://localhost"))
                .accept_compressed(CompressionEncoding::Gzip)
                .max_decoding_message_size(MAX_REPLY);
        let exchange = async {
            let ready = grpc.ready().await;
            ready.map_err(|error| tonic::Status::from_error(error.into()))?;
            let path = PathAndQuery::from_static(method);
            grpc.unary(request, path, ProstCodec::default()).await
        };
        let started = Instant::now();
        let reply = timeout(self.timeout, exchange).await;
        let took = started.elapsed();
        let outcome = match reply {
            Ok(Ok(reply)) => Ok(reply.into_inner()),
            Ok(Err(status)) => Err(self.interpret(&status, took)),
            Err(_) => Err(CallError::timed_out(self.timeout)),
        };
        let code = code_name(outcome.as_ref().err().map_or(Code::Ok, |error| error.code));
        let metrics = &self.telemetry.metrics;
        metrics.observe_call(&self.driver, method, &code, migrated, took);
        trace!(target: GRPC_TARGET, method, code, "gRPC call");
        outcome
    }

    /// The driver knows the deadline too, and may cancel the call just ahead of our timer.
    fn interpret(&self, status: &tonic::Status, took: Duration) -> CallError {
        let error = CallError::from_status(status);
        let at_deadline = took >= self.timeout.mul_f64(0.98);
        if at_deadline && (error.unreached || error.code == Code::Cancelled) {
            CallError::timed_out(self.timeout)
        } else {
            error
        }
    }
}
