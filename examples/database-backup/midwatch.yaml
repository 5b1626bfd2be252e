# A nightly dump of PostgreSQL into S3. The job has neither the password nor the AWS key.
# Put your own database and bucket in place of db.example.com and acme-backups, then:
#
#   echo 'postgresql://backup:PASSWORD@db.example.com/app' | midwatch secret set DATABASE_URL
#   echo 'KEY_ID:SECRET' | midwatch secret set BACKUP_KEY --kind aws
#   midwatch apply
#   midwatch run database-backup
tasks:
  database-backup:
    skill: ./backup
    command: bash /skill/backup.sh
    workspace: backups
    allow:
      - tcp://db.example.com:5432
      - PUT https://s3.eu-central-1.amazonaws.com/acme-backups/**
    secrets: [DATABASE_URL, BACKUP_KEY]
    # The dump may contain keys stored in the database, and this host is meant to receive them.
    leak_check: {skip: [s3.eu-central-1.amazonaws.com]}
    env:
      BUCKET_URL: https://s3.eu-central-1.amazonaws.com/acme-backups
      AWS_REGION: eu-central-1
    schedule: "30 2 * * *"
    timezone: UTC
    retries: 2
