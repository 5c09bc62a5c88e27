//! One unary call: fenced, with a deadline, measured.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use http::{Uri, uri::PathAndQuery};
use tokio::time::{Instant, timeout};
use tonic::{Code, client::Grpc, codec::CompressionEncoding};
use tonic_prost::ProstCodec;
use tracing::trace;

use super::socket::Channel;
use crate::{
    fence::Fence,
    model::{CallError, Name, code_name, text},
    telemetry::Telemetry,
};

/// The log target of each gRPC message, which needs `-v=5`.
pub(super) const MESSAGES: &str = "csi_attacher::grpc";
const MAX_REPLY: usize = 256 << 20;

#[derive(Clone)]
pub(super) struct Rpc {
    pub channel: Channel,
    pub timeout: Duration,
    pub fence: Fence,
    pub telemetry: Arc<Telemetry>,
    /// For metrics.
    pub driver: Name,
    pub max_log_length: Option<NonZeroUsize>,
}

impl Rpc {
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
            grpc.ready()
                .await
                .map_err(|error| tonic::Status::from_error(error.into()))?;
            grpc.unary(
                request,
                PathAndQuery::from_static(method),
                ProstCodec::default(),
            )
            .await
        };
        let started = Instant::now();
        let outcome = match timeout(self.timeout, exchange).await {
            Ok(Ok(reply)) => Ok(reply.into_inner()),
            Ok(Err(status)) => Err(self.interpret(&status, started.elapsed())),
            Err(_) => Err(CallError::timed_out(self.timeout)),
        };
        let code = code_name(
            outcome
                .as_ref()
                .map_or_else(|error| error.code, |_| Code::Ok),
        );
        self.telemetry.metrics.observe_call(
            &self.driver,
            method,
            code,
            migrated,
            started.elapsed(),
        );
        trace!(target: MESSAGES, method, code, "gRPC call");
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

    pub fn for_log(&self, reply: String) -> String {
        text::cut(
            reply,
            self.max_log_length.map_or(usize::MAX, NonZeroUsize::get),
        )
    }
}
