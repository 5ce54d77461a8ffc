"""Launcher that runs COMMAND with a JSON secret from AWS Secrets Manager as environment variables.

python cluster/aws_secrets.py SECRET COMMAND...
"""

import json
import os
import sys

import boto3

if __name__ == "__main__":
    secret_id, *command = sys.argv[1:]
    secret = boto3.client("secretsmanager").get_secret_value(SecretId=secret_id)
    environment = os.environ | json.loads(secret["SecretString"])
    os.execvpe(command[0], command, environment)
