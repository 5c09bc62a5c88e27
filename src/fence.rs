//! The Lease's renew deadline, checked beneath every buffer and retry.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Instant,
};

/// Whether this replica may act now. Clones share one state.
///
/// Each question reads the clock, so the answer is right even if the process was frozen and no
/// timer has fired yet.
#[derive(Clone, Debug)]
pub(crate) struct Fence(Arc<Mutex<State>>);

#[derive(Clone, Copy, Debug)]
enum State {
    Open,
    Closed,
    HeldUntil(Instant),
}

impl Fence {
    /// For a replica without an election, which may always act.
    pub(crate) fn open() -> Self {
        Self(Arc::new(Mutex::new(State::Open)))
    }

    /// For a standby.
    pub(crate) fn closed() -> Self {
        Self(Arc::new(Mutex::new(State::Closed)))
    }

    pub(crate) fn hold_until(&self, deadline: Instant) {
        *self.state() = State::HeldUntil(deadline);
    }

    /// Back to standby.
    pub(crate) fn close(&self) {
        *self.state() = State::Closed;
    }

    pub(crate) fn permits(&self) -> bool {
        match *self.state() {
            State::Open => true,
            State::Closed => false,
            State::HeldUntil(deadline) => Instant::now() < deadline,
        }
    }

    /// Whether the Lease was held and its deadline has come. A standby's has not: it still reads.
    pub(crate) fn expired(&self) -> bool {
        matches!(*self.state(), State::HeldUntil(deadline) if Instant::now() >= deadline)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A stream that sends nothing once its fence has expired.
#[derive(Debug)]
pub(crate) struct FencedStream<S> {
    stream: S,
    fence: Fence,
    /// A refusal is final, or a layer above could send the bytes that it kept in a later term.
    refused: bool,
}

impl<S> FencedStream<S> {
    pub(crate) fn new(stream: S, fence: Fence) -> Self {
        Self {
            stream,
            fence,
            refused: false,
        }
    }

    fn check(&mut self) -> io::Result<()> {
        self.refused = self.refused || self.fence.expired();
        if self.refused {
            return Err(io::Error::other("the Lease's renew deadline has passed"));
        }
        Ok(())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for FencedStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for FencedStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.check()?;
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.check()?;
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt, duplex},
        time::advance,
    };

    use super::*;

    const TERM: Duration = Duration::from_secs(10);

    #[tokio::test(start_paused = true)]
    async fn only_an_open_or_held_fence_permits_and_only_a_held_one_expires() {
        let answers = |fence: &Fence| (fence.permits(), fence.expired());
        assert_eq!(answers(&Fence::open()), (true, false));
        let fence = Fence::closed();
        assert_eq!(answers(&fence), (false, false));
        fence.clone().hold_until(Instant::now() + TERM);
        assert_eq!(answers(&fence), (true, false));
        advance(TERM).await;
        assert_eq!(answers(&fence), (false, true));
        fence.close();
        assert_eq!(answers(&fence), (false, false));
    }

    #[tokio::test(start_paused = true)]
    async fn no_byte_leaves_after_the_deadline_but_replies_still_arrive() {
        let fence = Fence::closed();
        let (near, mut far) = duplex(64);
        let mut stream = FencedStream::new(near, fence.clone());
        stream.write_all(b"standby ").await.unwrap();
        fence.hold_until(Instant::now() + TERM);
        stream.write_all(b"leader").await.unwrap();

        advance(TERM).await;
        let vectored = stream.write_vectored(&[IoSlice::new(b"late")]).await;
        assert!(vectored.is_err());
        assert!(stream.write_all(b"late").await.is_err());
        far.write_u8(7).await.unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), 7);

        fence.hold_until(Instant::now() + TERM);
        assert!(stream.write_all(b"next term").await.is_err());
        drop(stream);
        let mut received = String::new();
        far.read_to_string(&mut received).await.unwrap();
        assert_eq!(received, "standby leader");
    }
}
