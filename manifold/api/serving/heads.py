"""uvicorn's httptools protocol keeps a request's headers however long they grow. This does not."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from manifold.schemas import limits


class BoundedHeads(HttpToolsProtocol):
    _since_body = 0

    def data_received(self, data: bytes) -> None:
        self._since_body += len(data)
        super().data_received(data)
        if self._since_body > limits.HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {limits.HEAD_BYTES:,} bytes.")

    def on_body(self, body: bytes) -> None:
        self._since_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._since_body = 0
        super().on_message_complete()
