"""The real file lists FastDeploy's variables."""

FD_ENABLE_REQUEST_DISCONNECT_STOP_INFERENCE = 1
