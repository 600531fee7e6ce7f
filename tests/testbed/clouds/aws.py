"""A simulated AWS: moto's server, which checks signatures and an IAM policy, extended with stock-outs.

Arguments: the port for the tests, the port for AWS, and the policy.
"""

import datetime
import json
import logging
import sys
import threading

import boto3
import control
from moto import settings
from moto.autoscaling.models import FakeAutoScalingGroup, autoscaling_backends
from moto.autoscaling.responses import AutoScalingResponse
from moto.core.responses import ActionResult
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

REGION = "eu-west-1"
TEMPLATE = "k8s.io/cluster-autoscaler/node-template/"
stock_outs, activities, moto_lock = {}, {}, threading.Lock()
launch = FakeAutoScalingGroup.replace_autoscaling_group_instances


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


FakeAutoScalingGroup.replace_autoscaling_group_instances = launch_or_fail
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

    def add_group(self, name, most, stock_out, mixed=False, zones="a"):
        stock_outs[name] = stock_out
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

    def groups(self):
        with moto_lock:
            return {
                name: {
                    "target": group.desired_capacity,
                    "machines": [
                        f"aws:///{it.instance.placement.zone}/{it.instance.id}" for it in group.instance_states
                    ],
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
