"""An externalgrpc server in grpcio, behind mutual TLS.

Arguments: the port for the tests, the port for gRPC, and a folder with ca.pem, server.pem and server.key.
"""

import itertools
import pathlib
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import control
import grpc

pb, services = grpc.protos_and_services("provider.proto")
DELETION_SECONDS = 2


class Cloud(services.CloudProviderServicer):
    def __init__(self):
        self.all, self.increases, self.serial = {}, [], itertools.count(1)
        self.released = threading.Event()

    def environment(self):
        return {}

    def add_group(self, name, most, stock_out, real_cores=4, layout="1.35", hangs=False, unneeded=None, price=0):
        """With `layout=None`, the optional calls are unimplemented. With `hangs`, no increase is answered in time."""
        self.all[name] = {
            "most": most,
            "stock_out": stock_out,
            "layout": layout,
            "hangs": hangs,
            "unneeded": unneeded,
            "cores": real_cores,
            "price": price,
            "machines": [],
            "deleting": {},
        }

    def resize(self, name, size):
        machines = self.all[name]["machines"]
        del machines[size:]
        machines.extend(f"sandbox://{name}-{next(self.serial)}" for _ in range(size - len(machines)))

    def groups(self):
        return {
            name: {
                "target": len(group["machines"]),
                "cores": group["cores"],
                "machines": [] if group["stock_out"] else group["machines"] + still_deleting(group),
            }
            for name, group in list(self.all.items())
        }

    def increases_asked(self):
        return self.increases

    def Refresh(self, request, context):
        return pb.Empty()

    def NodeGroups(self, request, context):
        return pb.Groups(nodeGroups=[{"id": name, "maxSize": group["most"]} for name, group in list(self.all.items())])

    def NodeGroupTargetSize(self, request, context):
        return pb.Size(targetSize=len(self.all[request.id]["machines"]))

    def NodeGroupIncreaseSize(self, request, context):
        group = self.all[request.id]
        self.increases.append(f"{request.id}+{request.delta}")
        if group["hangs"]:
            # The increase takes effect only after the caller has given up and the test has called `release`.
            gone = threading.Event()
            context.add_callback(gone.set)
            gone.wait()
            self.released.wait()
        self.resize(request.id, len(group["machines"]) + request.delta)
        return pb.Empty()

    def release(self):
        self.released.set()

    def NodeGroupDeleteNodes(self, request, context):
        group = self.all[request.id]
        for node in request.nodes:
            is_fake = node.annotations.get("k8s.io/cluster-autoscaler/fake-node-reason") == "create-error"
            if not (is_fake if group["stock_out"] else node.labels.get("pool") == request.id):
                context.abort(grpc.StatusCode.UNKNOWN, f"{node.name} is not described as it should be")
            group["deleting"][node.providerID] = time.monotonic() + DELETION_SECONDS
            group["machines"].remove(node.providerID)
        return pb.Empty()

    def NodeGroupNodes(self, request, context):
        group = self.all[request.id]
        error = {"errorCode": "OutOfStock", "errorMessage": group["stock_out"], "instanceErrorClass": 1}
        status = (
            {"instanceState": "creating", "errorInfo": error} if group["stock_out"] else {"instanceState": "running"}
        )
        present = [{"id": id, "status": status} for id in list(group["machines"])]
        deleting = [{"id": id, "status": {"instanceState": "deleting"}} for id in still_deleting(group)]
        return pb.Instances(instances=present + deleting)

    def NodeGroupTemplateNodeInfo(self, request, context):
        name = f"template-{next(self.serial)}"
        size = {
            "cpu": pb.Quantity(string="4"),
            "memory": pb.Quantity(string="16Gi"),
            "nvidia.com/gpu": pb.Quantity(string="0"),
        }
        labels = {"pool": request.id, "kubernetes.io/hostname": name}
        node = pb.Node(metadata={"name": name, "labels": labels}, status=pb.NodeStatus(capacity=size, allocatable=size))
        return (
            pb.Template(nodeInfo=node)
            if self.is_old(request, context)
            else pb.Template(nodeBytes=node.SerializeToString())
        )

    def NodeGroupGetOptions(self, request, context):
        if not self.all[request.id]["layout"]:
            # This is how cluster-autoscaler's example server says it.
            context.abort(grpc.StatusCode.UNKNOWN, "GetOptions not implemented")
        seconds, given = self.all[request.id]["unneeded"], request.defaults
        options = pb.Options(scaleDownUtilizationThreshold=given.scaleDownUtilizationThreshold)
        if self.is_old(request, context):
            options.scaleDownUnneededTime.duration = (
                seconds * 10**9 if seconds else given.scaleDownUnneededTime.duration
            )
        else:
            options.scaleDownUnneededDuration.seconds = seconds or given.scaleDownUnneededDuration.seconds
        return pb.OptionsReply(nodeGroupAutoscalingOptions=options)

    def PricingNodePrice(self, request, context):
        hours = (request.endTimestamp.seconds - request.startTimestamp.seconds) / 3600
        return pb.Price(price=self.all[request.node.labels["pool"]]["price"] * hours)

    def is_old(self, request, context):
        return (self.all[request.id]["layout"] or context.abort(grpc.StatusCode.UNIMPLEMENTED, "no")) == "1.34"


def still_deleting(group):
    return [id for id, end in list(group["deleting"].items()) if time.monotonic() < end]


def main(control_port, port, folder):
    ca, certificate, key = (pathlib.Path(folder, name).read_bytes() for name in ["ca.pem", "server.pem", "server.key"])
    cloud, server = Cloud(), grpc.server(ThreadPoolExecutor(4))
    services.add_CloudProviderServicer_to_server(cloud, server)
    server.add_secure_port(f"127.0.0.1:{port}", grpc.ssl_server_credentials([(key, certificate)], ca, True))
    server.start()
    control.serve(cloud, int(control_port))


main(*sys.argv[1:])
