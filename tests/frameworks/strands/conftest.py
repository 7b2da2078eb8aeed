import os

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # Strands defaults to Bedrock, and so to boto3
