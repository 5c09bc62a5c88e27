driverName: mock.csi.example.com
attacher:
  image: csi-attacher:0.1.0
  socket: /run/driver/controller.sock
  socketVolume: sockets
rules:
  events: true
