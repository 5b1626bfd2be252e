# One PUT takes up to 5 GiB. For more, use boto3, whose upload_file sends parts.
set -euo pipefail

dump="/tmp/$MIDWATCH_DATE.dump"
pg_dump --format=custom --file="$dump" "$DATABASE_URL"
pg_restore --list "$dump" >/dev/null

# curl signs with the placeholders, and the gateway signs again with the real key.
curl --fail-with-body --silent --show-error \
    --aws-sigv4 "aws:amz:$AWS_REGION:s3" --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" \
    --header "x-amz-content-sha256: $(sha256sum <"$dump" | cut -d' ' -f1)" \
    --upload-file "$dump" "$BUCKET_URL/$MIDWATCH_DATE.dump"

echo "Stored $(du -h "$dump" | cut -f1) as $BUCKET_URL/$MIDWATCH_DATE.dump"
