# For `scripts/services start secure-hbase`: by SASL, into the namespace `tidemill`. Extra: kerberos.
# By HTTPS it is hbase://localhost:9191/tidemill:?auth=kerberos&transport=https&ca=FOLDER/ca.pem
store: hbase://localhost:9190/tidemill:?auth=kerberos
kerberos:
  keytab: ${XDG_CACHE_HOME:-~/.cache}/tidemill/services/kdc/tidemill.keytab
  config: ${XDG_CACHE_HOME:-~/.cache}/tidemill/services/kdc/krb5.conf
