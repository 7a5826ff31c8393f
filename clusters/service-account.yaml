# The head's identity. Workers need none: only the driver reads and writes the bucket.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: automed
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::YOUR_ACCOUNT:role/YOUR_BUCKET_ROLE
