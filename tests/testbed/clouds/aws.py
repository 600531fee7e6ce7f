"""A simulated AWS: moto's server, which checks signatures and an IAM policy.

It is extended with stock-outs, slow terminations and instance refreshes.

Arguments: the port for the tests, the port for AWS, and the policy.
"""

import datetime
import hashlib
import json
import logging
import pathlib
import sys
import threading
import time

import boto3
import control
from moto import settings
from moto.autoscaling.models import (
    AutoScalingBackend,
    FakeAutoScalingGroup,
    autoscaling_backends,
)
from moto.autoscaling.responses import AutoScalingResponse
from moto.core.responses import ActionResult
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

REGION = "eu-west-1"
TEMPLATE = "k8s.io/cluster-autoscaler/node-template/"
stock_outs, activities, moto_lock = {}, {}, threading.Lock()
cores, refreshes, terminations = {}, {}, []
launch = FakeAutoScalingGroup.replace_autoscaling_group_instances
terminate = AutoScalingBackend.terminate_instance
TERMINATION_SECONDS = 2


def launch_or_fail(group, *arguments):
    if not stock_outs.get(group.name):
        return launch(group, *arguments)
    activities.setdefault(group.name, []).insert(
        0,
        {
            "Description": "Launching a new EC2 instance.",
            "StartTime": datetime.datetime.now(datetime.timezone.utc),
            "StatusCode": "Failed",
            "StatusMessage": stock_outs[group.name],
        },
    )


def terminate_slowly(backend, instance_id, should_decrement):
    states = (state for group in backend.autoscaling_groups.values() for state in group.instance_states)
    state = next(state for state in states if state.instance_id == instance_id)
    activity = terminate(backend, instance_id, should_decrement)
    state.lifecycle_state = "Terminating"
    terminations.append((state, time.monotonic() + TERMINATION_SECONDS))
    return activity


def listed_instances(group):
    terminating = [state for state, end in terminations if time.monotonic() < end]
    return group.instance_states + [state for state in terminating if state.auto_scaling_group_name == group.name]


FakeAutoScalingGroup.replace_autoscaling_group_instances = launch_or_fail
FakeAutoScalingGroup.instances = property(listed_instances)
AutoScalingBackend.terminate_instance = terminate_slowly
AutoScalingResponse.describe_instance_refreshes = lambda response: ActionResult(
    {"InstanceRefreshes": refreshes.get(response._get_param("AutoScalingGroupName"), [])}
)
AutoScalingResponse.describe_scaling_activities = lambda response: ActionResult(
    {"Activities": activities.get(response._get_param("AutoScalingGroupName"), [])}
)


class Cloud:
    def __init__(self, port, policy):
        self.endpoint = f"http://127.0.0.1:{port}"
        self.admin = {"AccessKeyId": "none", "SecretAccessKey": "none"}
        everything = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}
        self.daemon = self.user("plimsoll", policy)
        self.admin = self.user("admin", json.dumps(everything))
        settings.INITIAL_NO_AUTH_ACTION_COUNT = 0
        self.scaling, ec2 = self.client("autoscaling"), self.client("ec2")
        # An m5.xlarge has 4 cores and 16Gi.
        data = {"InstanceType": "m5.xlarge", "ImageId": "ami-12345678"}
        ec2.create_launch_template(LaunchTemplateName="nodes", LaunchTemplateData=data)

    def client(self, service):
        return boto3.client(
            service,
            REGION,
            endpoint_url=self.endpoint,
            aws_access_key_id=self.admin["AccessKeyId"],
            aws_secret_access_key=self.admin["SecretAccessKey"],
        )

    def user(self, name, policy):
        iam = self.client("iam")
        iam.create_user(UserName=name)
        iam.put_user_policy(UserName=name, PolicyName=name, PolicyDocument=policy)
        return iam.create_access_key(UserName=name)["AccessKey"]

    def environment(self):
        return {
            "AWS_ACCESS_KEY_ID": self.daemon["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": self.daemon["SecretAccessKey"],
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def sign_in(self, home):
        """Does what `aws sso login` does, and returns the profile and the URL of an SSO portal."""
        start_url = "https://example.invalid/start"
        cache = pathlib.Path(home, ".aws/sso/cache", hashlib.sha1(start_url.encode()).hexdigest() + ".json")
        cache.parent.mkdir(parents=True)
        cache.write_text(json.dumps({"accessToken": "signed-in", "expiresAt": "2999-01-01T00:00:00Z"}))
        keys = {"accessKeyId": self.daemon["AccessKeyId"], "secretAccessKey": self.daemon["SecretAccessKey"]}
        reply = json.dumps({"roleCredentials": {**keys, "expiration": int(time.time() + 3600) * 1000}})

        server = make_server("127.0.0.1", 0, Response(reply))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        profile = f"sso_start_url = {start_url}\nsso_region = {REGION}\nsso_account_id = 1\nsso_role_name = scaler"
        return {"profile": profile, "portal": f"http://127.0.0.1:{server.port}"}

    def add_group(self, name, most, stock_out, real_cores=4, mixed=False, zones="a"):
        stock_outs[name], cores[name] = stock_out, real_cores
        template = {"LaunchTemplateName": "nodes", "Version": "$Latest"}
        overrides = [{"InstanceType": "m5.2xlarge"}, {"InstanceType": "m5.xlarge"}]
        policy = {"LaunchTemplate": {"LaunchTemplateSpecification": template, "Overrides": overrides}}
        tags = {"k8s.io/cluster-autoscaler/prod": "owned", TEMPLATE + "label/pool": name}
        self.scaling.create_auto_scaling_group(
            AutoScalingGroupName=name,
            MinSize=0,
            MaxSize=most,
            DesiredCapacity=0,
            AvailabilityZones=[REGION + zone for zone in zones],
            Tags=[{"Key": key, "Value": value} for key, value in tags.items()],
            **({"MixedInstancesPolicy": policy} if mixed else {"LaunchTemplate": template}),
        )

    def resize(self, name, size):
        self.scaling.set_desired_capacity(AutoScalingGroupName=name, DesiredCapacity=size)

    def set_refresh(self, name, status):
        refreshes[name] = [{"Status": status}]

    def protect(self, name, instance, is_protected):
        self.scaling.set_instance_protection(
            AutoScalingGroupName=name, InstanceIds=[instance], ProtectedFromScaleIn=is_protected
        )

    def groups(self):
        with moto_lock:
            return {
                name: {
                    "target": group.desired_capacity,
                    "cores": cores[name],
                    "machines": [f"aws:///{it.availability_zone}/{it.instance_id}" for it in group.instances],
                }
                for name, group in autoscaling_backends["123456789012"][REGION].autoscaling_groups.items()
            }


def main(control_port, port, policy):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = DomainDispatcherApplication(create_backend_app)

    def one_at_a_time(*request):
        with moto_lock:
            return list(moto(*request))

    server = make_server("127.0.0.1", int(port), one_at_a_time, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    control.serve(Cloud(port, policy), int(control_port))


main(*sys.argv[1:])
