"""Beam's pool of Python workers. Its own command would listen on every interface."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from apache_beam.portability.api import beam_fn_api_pb2_grpc as api
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

server = grpc.server(ThreadPoolExecutor())
pool = BeamFnExternalWorkerPoolServicer(use_process=True)
api.add_BeamFnExternalWorkerPoolServicer_to_server(pool, server)
server.add_insecure_port(sys.argv[1])
server.start()
server.wait_for_termination()
