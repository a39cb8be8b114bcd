# For `scripts/services start secure-hbase`: by SASL, into the namespace `tidemill`. Extra: kerberos.
# By HTTPS it is hbase://localhost:9191/tidemill:?auth=kerberos&transport=https&ca=FILE,
# where FILE is ~/.cache/tidemill/services/certificates/ca.pem.
store: hbase://localhost:9190/tidemill:?auth=kerberos
kerberos:
  keytab: ${XDG_CACHE_HOME:-~/.cache}/tidemill/services/kdc/tidemill.keytab
  config: ${XDG_CACHE_HOME:-~/.cache}/tidemill/services/kdc/krb5.conf
# With `scripts/services start secure-hadoop` too: dump --on hadoop.
hadoop:
  scratch: hdfs://secured/tmp/tidemill
  home: ${XDG_CACHE_HOME:-~/.cache}/tidemill/services/secure-hadoop
  maps: 2
